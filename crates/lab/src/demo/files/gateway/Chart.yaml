apiVersion: v2
name: gateway
description: The front of Beacon, a small network function
version: "@version@"
