app_name: "NAME"
app_version: "1.0-1"
maintain_user_overrides: true
maintain_attributes: true

# Values that depend on the site, as CEL over its facts.
farside:
  charts:
    - name: "NAME"
      system_overrides:
        nodes: site.nodeCount
