apiVersion: v1
name: pager
version: 0.1.0
