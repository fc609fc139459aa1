apiVersion: v2
name: farside
description: Farside's hub, or its operator
version: 0.1.0
kubeVersion: ">=1.32.0-0"
