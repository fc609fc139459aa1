app_name: pager
app_version: 1.0-1
maintain_user_overrides: true
