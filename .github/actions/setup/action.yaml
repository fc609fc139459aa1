name: Set up
description: Prepares a runner to build Farside and to run sandboxes.

runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
    - shell: bash
      run: |
        rustup default 1.95.0
        # A sandbox's nodes are user namespaces, which Ubuntu restricts.
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
