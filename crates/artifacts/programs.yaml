# Every package that Farside downloads, for Linux on x86-64.
# A conda file lies in conda-forge's linux-64 folder; a Debian file lies under the mirror's root.
kubernetes-server:
  conda: {file: kubernetes-server-1.34.3-h6950dcc_0.conda, sha256: 631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907}
kubernetes-node:
  conda: {file: kubernetes-node-1.34.3-h6950dcc_0.conda, sha256: d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16}
# Earlier minor versions, for Releases that a site passes through.
kubernetes-server@1.32:
  conda: {file: kubernetes-server-1.32.3-h6d84b8b_0.conda, sha256: 2eef4c59ad4505b7b42c3e5aff72bb62fffa1d1c58f8ed8c90a339ff5f58cf6d}
kubernetes-node@1.32:
  conda: {file: kubernetes-node-1.32.3-h6d84b8b_0.conda, sha256: 063ee1d817ee574d52bc037651c96b7dcb7c832fc228fb705bc52a88fec86786}
etcd-server@3.4:
  conda: {file: etcd-3.4.16-ha8f183a_0.tar.bz2, sha256: 0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4}
kubernetes-server@1.33:
  conda: {file: kubernetes-server-1.33.4-hc050d84_0.conda, sha256: a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9}
kubernetes-node@1.33:
  conda: {file: kubernetes-node-1.33.4-hc050d84_0.conda, sha256: 9b18045f00f969cfd1691a7744bdd536e531c80b01178b73fadfc3fc181cb8aa}
kubernetes-client:
  conda: {file: kubernetes-client-1.34.3-h6950dcc_0.conda, sha256: 1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e}
kubernetes-helm:
  conda: {file: kubernetes-helm-4.2.0-h519d9b9_0.conda, sha256: 3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b}
kustomize:
  conda: {file: kustomize-5.8.1-ha8f183a_0.conda, sha256: be2209a7226f840c39efa6a794706dbabcea5638fa4c31c658b513a95d3c8856}
flux:
  conda: {file: flux-2.8.8-hfc2019e_0.conda, sha256: 12cb961cfdf5d6b0db0c5472780fcb8c97df02be05c31da5e52c8fc766b88e5b}
runc:
  conda: {file: runc-1.4.1-hc050d84_0.conda, sha256: 6966bf948a415cb97c4858720245dfe7083d9ecbd3a5260671bb65f92c891250}
libseccomp:
  conda: {file: libseccomp-2.6.0-hb03c661_0.conda, sha256: 5702c323cc6e1b9327f4f2aad32269301a4189944cdc847ee3ac9d6f96694d24}
cni-plugins:
  conda: {file: cni-plugins-1.3.0-ha8f183a_0.conda, sha256: 0bc7985c802700112d0e6de90bebf300518a7bf68d2767b5654ce7f90bc98245}
coredns:
  conda: {file: coredns-1.8.4-ha8f183a_0.tar.bz2, sha256: c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e}
# Debian's etcd is preferred: conda-forge's 3.4 cannot stream lists to Kubernetes 1.34.
etcd-server:
  debian: {suite: trixie, file: pool/main/e/etcd/etcd-server_3.5.16-4_amd64.deb, sha256: 0875921bb0d023f2af9b8e15cdfbe417a03e65731345fb832c40f9c2dd72967b}
  conda: {file: etcd-3.4.16-ha8f183a_0.tar.bz2, sha256: 0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4}
containerd:
  debian: {suite: trixie, file: pool/main/c/containerd/containerd_1.7.24~ds1-6+deb13u1_amd64.deb, sha256: ed708deb96fe476a3bce4efa5c0538dfbcf717ab9a7c7944ba7260342c25899c}
busybox-static:
  debian: {suite: bookworm, file: pool/main/b/busybox/busybox-static_1.35.0-4+deb12u1+b1_amd64.deb, sha256: 3d3fdbe91d4660c873e14b092c213fe81c1da6362daa236eb25d0171eb108744}
iptables:
  debian: {suite: bookworm, file: pool/main/i/iptables/iptables_1.8.9-2_amd64.deb, sha256: 2928d3ca6ca8a3dc3f423f6752822b1f3614a5ba609ff7806bcba4449ffe90e1}
libxtables12:
  debian: {suite: bookworm, file: pool/main/i/iptables/libxtables12_1.8.9-2_amd64.deb, sha256: cb841d66950a43af4a398625313d2f3da9065299c9738538de6c2c3495857040}
libmnl0:
  debian: {suite: bookworm, file: pool/main/libm/libmnl/libmnl0_1.0.4-3_amd64.deb, sha256: 4581f42e3373cb72f9ea4e88163b17873afca614a6c6f54637e95aa75983ea7c}
libnftnl11:
  debian: {suite: bookworm, file: pool/main/libn/libnftnl/libnftnl11_1.2.4-2_amd64.deb, sha256: 9e619e1470a1915264e906020f3bfc046fd8458043b1342686d997b5078213af}
git:
  debian: {suite: bookworm, file: pool/main/g/git/git_2.39.5-0+deb12u3_amd64.deb, sha256: 637a85ddd6247fab13bdd0592f2f39aff04ce4dbf0655d3ab553ac359a38ce6f}
