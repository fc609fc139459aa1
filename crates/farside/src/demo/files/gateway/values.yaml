image: "@image@"
site: nowhere
