# F5's charts are not public, so the keys of their values, their order and the sizes are guesses.
apiVersion: farside.dev/v1alpha1
kind: Product
spec:
  name: bnk
  version: 0.0.0
  defaultSize: Small
  sizes:
    Tiny: {name: Tiny, cpus: 1, memory: 2Gi, hugepages: 1536Mi}
    Small: {name: Small, cpus: 2, memory: 4Gi, hugepages: 3Gi}
    Medium: {name: Medium, cpus: 4, memory: 8Gi, hugepages: 6Gi}
    Large: {name: Large, cpus: 8, memory: 16Gi, hugepages: 12Gi}
    Max: {name: Max, cpus: 16, memory: 30Gi, hugepages: 24Gi}
  settings:
    type: object
    properties:
      storageClassName: {type: string, default: ""}
      clusterIssuer: {type: string, default: ""}
      networkAttachments: {type: array, items: {type: string}, default: []}
      gatewayAPI: {type: boolean, default: true}
      logging: &switch {type: boolean, default: false}
      metrics: *switch
      pseudoCNI: *switch
      dynamicRouting: *switch
      coreCollection: *switch
      firewallACL: *switch
      parts:
        type: object
        default: {}
        properties:
          tmm: &part {type: object, default: {}}
          cneController: *part
          pseudoCNI: *part
          coremon: *part
  sharedCrds:
    - name: Gateway API
      accepts: ">=1.2 <2"
      requires: [gatewayclasses.gateway.networking.k8s.io, gateways.gateway.networking.k8s.io, httproutes.gateway.networking.k8s.io]
  checks:
    - {probe: CertManager}
    - {probe: ClusterIssuer, names: settings.clusterIssuer}
    - {probe: Cni, variable: TMM_CALICO_ROUTER}
    - {probe: SriovPlugin}
    - {probe: SriovConfig}
    - {probe: Multus}
    - {probe: NetworkAttachments, names: settings.networkAttachments}
    - {probe: ScalableFunctionConfig}
    - {probe: DpuTaint}
    - {probe: Doca}
    - {probe: ScalableFunctions}
    - {probe: VirtualFunctions}
    - {probe: Vfio}
    - {probe: Cpu, minimum: size.cpus}
    - {probe: Memory, minimum: size.memory}
    - {probe: Hugepages, minimum: size.hugepages}
    - {probe: OpenVswitch}
    - {probe: HostRouting}
  dpu:
    labels: {app: f5-tmm}
  components:
    - name: rabbitmq
      chart: {name: rabbitmq, version: 0.0.0}
      images: {rabbit: "any:0"}
      set: &common
        images: images
        global.registry: registry
        global.deploymentSize: size.name
        global.storageClassName: settings.storageClassName
        global.clusterIssuer: settings.clusterIssuer
    - {name: crd-conversion, title: CRDConversion, chart: {name: crdconversion|crd-conversion, version: 0.0.0}, images: {crd-conversion: "any:0"}, set: *common}
    - {name: cwc, chart: {name: cwc, version: 0.0.0}, images: {cwc: "any:0"}, dependsOn: [rabbitmq], set: *common}
    - {name: dssm, title: DSSM, chart: {name: dssm, version: 0.0.0}, images: {dssm: "any:0"}, set: *common}
    - {name: ipam-controller, title: IPAMController, chart: {name: ipam-controller, version: 0.0.0}, images: {ipam: "any:0"}, set: *common}
    - {name: fluentd, chart: {name: fluentd, version: 0.0.0}, images: {fluent: "any:0"}, enabled: settings.logging, set: *common}
    - {name: observer, chart: {name: observer, version: 0.0.0}, images: {observer: "any:0"}, enabled: settings.metrics, set: *common}
    - {name: otel-collector, chart: {name: otel-collector, version: 0.0.0}, images: {opentelemetry: "any:0"}, enabled: settings.metrics, set: *common}
    - {name: afm, chart: {name: afm, version: 0.0.0}, images: {afm: "any:0"}, enabled: settings.firewallACL, set: *common}
    - name: coremond
      chart: {name: coremond, version: 0.0.0}
      images: {coremond: "any:0"}
      enabled: settings.coreCollection
      set: {<<: *common, coremon: settings.parts.coremon}
    - name: csrc
      title: CSRC
      chart: {name: csrc, version: 0.0.0}
      images: {csrc: "any:0"}
      enabled: settings.pseudoCNI
      set: {<<: *common, pseudoCNI: settings.parts.pseudoCNI}
    - name: f5-ingress
      chart: {name: f5ingress|cne-controller, version: 0.0.0}
      images: {f5ingress: "any:0"}
      dependsOn: [cwc]
      set: {<<: *common, gatewayAPI: settings.gatewayAPI, cneController: settings.parts.cneController}
    - name: f5-tmm
      chart: {name: f5-tmm, version: 0.0.0}
      images: {tmm: "any:0"}
      dataPlane: true
      dependsOn: [dssm, f5-ingress]
      set:
        <<: *common
        tmm: settings.parts.tmm
        networkAttachments: settings.networkAttachments
        dynamicRouting.enabled: settings.dynamicRouting
