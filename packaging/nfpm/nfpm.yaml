# The .deb. ../deb.go sets the variables; STAGE holds what the archive does.
name: prole-image
arch: ${DEB_ARCH}
version: ${DEB_VERSION}
version_schema: none
section: admin
priority: optional
maintainer: The prole-image authors <nobody@example.invalid>
homepage: https://github.com/prole-image/prole-image
description: |-
  builder of disk images whose machines form a k3s cluster
  Build one image, flash it to every card, and power the machines on:
  Raspberry Pis and small x86 machines find each other and form a cluster,
  with no inventory, no SSH and no token to copy.
recommends: [ca-certificates]
# All but the first are for `--base debian`.
suggests: [bash-completion, mmdebstrap, debian-archive-keyring, e2fsprogs, dosfstools, mtools, uidmap, qemu-user-static]
contents:
  - {expand: true, src: "${STAGE}/prole-image", dst: /usr/bin/prole-image}
  - {expand: true, src: "${STAGE}/man/prole-image.1.gz", dst: /usr/share/man/man1/prole-image.1.gz}
  - {expand: true, src: "${STAGE}/completions/prole-image.bash", dst: /usr/share/bash-completion/completions/prole-image}
  - {expand: true, src: "${STAGE}/completions/_prole-image", dst: /usr/share/zsh/vendor-completions/_prole-image}
  - {expand: true, src: "${STAGE}/completions/prole-image.fish", dst: /usr/share/fish/vendor_completions.d/prole-image.fish}
  - {expand: true, src: "${STAGE}/LICENSE", dst: /usr/share/doc/prole-image/copyright}
  - {expand: true, src: "${STAGE}/THIRD-PARTY-LICENSES", dst: /usr/share/doc/prole-image/}
  - {expand: true, src: "${STAGE}/README.md", dst: /usr/share/doc/prole-image/}
  - {expand: true, src: "${STAGE}/CHANGELOG.md", dst: /usr/share/doc/prole-image/}
  - {expand: true, src: "${STAGE}/docs/*", dst: /usr/share/doc/prole-image/docs/}
