# hub or operator. Install the chart once for each.
role: hub
# What `farside image` makes.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

sites:
  # The HOST:PORT that nodes dial. With none, only pods of this cluster reach the hub.
  address: ""
  # Of the Service farside-sites. With NodePort, each address's port is the node's.
  serviceType: LoadBalancer
  annotations: {}
proxy:
  # The HOST:PORT at which people reach sites, through that Service too. With none, they forward a port.
  address: ""
store:
  size: 20Gi
  storageClass: ""
  # s3://BUCKET[/PREFIX], in place of the volume; and a Secret of AWS_ACCESS_KEY_ID and the like.
  url: ""
  secret: ""
# Of the hub. More than one need store.url.
replicas: 1

# Namespaces whose objects act with this program's own rights.
trustedNamespaces: []
# Lets the hub act as any ServiceAccount, so that Flux objects can deliver to its own cluster.
localDelivery: false
# The API groups of products' CRDs, whose objects the operator must see to remove a product.
productGroups: []
# All rights, in place of the least. Trusted namespaces need it to deliver to this cluster.
clusterAdmin: false

# text or json.
logFormat: text
# A hub needs 90 KiB more for each site.
resources:
  requests: {cpu: 20m, memory: 64Mi}
priorityClassName: ""
env: []
extraArgs: []
