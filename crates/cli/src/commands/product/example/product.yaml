# A call router in five parts. Each is a stand-in: a web server that shows its own configuration.
apiVersion: farside.dev/v1alpha1
kind: Product
metadata:
  name: "@name@-1.0.0"
spec:
  name: "@name@"
  version: 1.0.0

  defaultSize: Small
  sizes:
    Small: {forwarders: 1, cpus: 1, memory: 1Gi}
    Large: {forwarders: 3, cpus: 8, memory: 16Gi}

  settings:
    type: object
    required: [region]
    properties:
      region: {type: string, pattern: "^[a-z]+$"}
      mtu: {type: integer, minimum: 1280, maximum: 9000, default: 1500}
      networks: {type: array, items: {type: string}, default: []}
      monitoring: {type: boolean, default: true}

  checks:
    - {probe: Cpu, minimum: size.cpus, severity: FAIL}
    - {probe: Memory, minimum: size.memory}
    - {probe: Hugepages, minimum: 1Gi}
    - {probe: NetworkAttachments, names: settings.networks, when: "settings.networks != []"}
    - name: Clock
      scope: DataPlane
      severity: FAIL
      expression: "'@name@.example/clock' in node.labels"
      found: "'no such label'"
      needs: a label that names the node's source of time
      remedy: run `kubectl label node NODE @name@.example/clock=ptp`

  components:
    - name: store
      chart: &chart {name: "@name@-part", version: 1.0.0}
      images: &images {main: "busybox:1"}
      set: &common
        image: images.main.name
        imagePullSecrets: registry.imagePullSecrets
        imagePullPolicy: registry.imagePullPolicy
    - name: directory
      chart: *chart
      images: *images
      set: {<<: *common, config.region: settings.region}
    - name: signalling
      chart: *chart
      images: *images
      dependsOn: [store, directory]
      set: {<<: *common, config.store: "instance.name + '-store'"}
    - name: forwarder
      chart: *chart
      images: *images
      dependsOn: [signalling]
      dataPlane: true
      set:
        <<: *common
        replicas: size.forwarders
        config.mtu: settings.mtu
        config.networks: settings.networks
        config.offload: facts.nodes.exists(node, node.dpu)
    - name: monitor
      chart: *chart
      images: *images
      enabled: settings.monitoring
      set: *common

  crds:
    manifests:
      - apiVersion: apiextensions.k8s.io/v1
        kind: CustomResourceDefinition
        metadata:
          name: routes.@name@.example
        spec:
          group: "@name@.example"
          scope: Namespaced
          names: {kind: Route, plural: routes}
          versions:
            - name: v1
              served: true
              storage: true
              schema:
                openAPIV3Schema:
                  type: object
                  properties:
                    spec:
                      type: object
                      properties:
                        number: {type: string}
                        to: {type: string}
