apiVersion: v2
name: greeting
description: One ConfigMap, so that it needs no image
version: 1.0.0
