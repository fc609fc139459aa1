image: ""
message: all is well
replicas: 1
