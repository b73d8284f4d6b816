# Real k3s and the vendors' images, which the tests replace with a stand-in and fixtures.
# NOT YET RUN: a failure may be this file's fault.
name: real

on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - {board: rpi4, base: raspios-trixie}
          - {board: rpi4, base: ubuntu-24.04}
          - {board: rpi5, base: ubuntu-26.04}
          - {board: rpi3, base: raspios-bookworm-armhf}
          - {board: x86, base: debian-cloud}
          - {board: x86, base: ubuntu-24.04}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - run: make build
      - run: bin/prole-image build --board ${{ matrix.board }} --base ${{ matrix.base }} -o node.img
      - run: bin/prole-image inspect node.img
      - name: Flash a file with a name, and then again
        run: |
          truncate --reference node.img card.img
          bin/prole-image flash node.img card.img --name one --yes
          bin/prole-image flash node.img card.img --name two --yes
      - name: Check every filesystem
        run: |
          loop=$(sudo losetup --find --show --partscan --read-only card.img)
          for part in "$loop"p*; do
            case $(sudo blkid --probe --output value --match-tag TYPE "$part") in
            ext4) sudo e2fsck -fn "$part" ;;
            vfat) sudo fsck.vfat -n "$part" ;;
            esac
          done

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        base: [debian, debian-cloud, ubuntu-24.04]
    env:
      PROLE_BASE: ${{ matrix.base }}
      K3S_BINARY: /tmp/k3s
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - name: Download k3s
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release download --repo k3s-io/k3s --pattern k3s --pattern sha256sum-amd64.txt --dir /tmp
          cd /tmp
          sha256sum --check --ignore-missing sha256sum-amd64.txt
          chmod +x k3s
      - run: make demo
      - if: failure()
        run: sudo chown -R "$USER" out
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.base }}
          path: out/e2e

  # The lab reaches no registry. So the runner itself becomes a server, on which real k3s can run pods.
  server:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - run: make build && sudo install bin/prole-image /usr/local/bin/
      - name: Install in place
        run: |
          address=$(ip -json route show default | jq -r '.[0].prefsrc')
          printf 'version: 1\npeers: [%s]\n' "$address" | tee prole.yaml >plain.yaml
          prole-image bundle --board x86
          tar xzf prole-x86.tar.gz prole-firstboot
          sudo ./prole-firstboot install prole-x86.tar.gz
          prole-image status --wait 1 --wide
          prole-image kubeconfig
          echo "NODE=$(kubectl get nodes -o 'jsonpath={.items[0].metadata.name}')" >>"$GITHUB_ENV"
      - name: Run pods, and report health on the Node
        run: |
          kubectl -n kube-system wait --for=create deployment/coredns --timeout=5m
          kubectl -n kube-system rollout status deployment/coredns --timeout=5m
          kubectl wait "node/$NODE" --for='jsonpath={.status.conditions[?(@.type=="ProleProblem")].status}' --timeout=3m
          # A runner may well have findings, such as pending updates.
          prole-image health --json >health.json || true
          jq --exit-status '.findings // [] | all(.unknown != true or .unasked)' health.json
      - name: Keep Secrets from a read-only kubeconfig
        run: |
          prole-image kubeconfig --read-only --print >viewer.yaml
          kubectl --kubeconfig viewer.yaml get pods --all-namespaces
          test "$(kubectl --kubeconfig viewer.yaml auth can-i get secrets --all-namespaces)" = no
      - name: Apply host settings, undo a bad one, and drop them
        run: |
          before=$(sysctl -n vm.swappiness)
          cat plain.yaml - >prole.yaml <<'END'
          packages: [sl]
          host: {sysctl: {vm.swappiness: 13}, modules: [dummy]}
          END
          status=0
          prole-image apply --dry-run --json --exit-code || status=$?
          test "$status" = 3
          prole-image apply --yes
          test "$(sysctl -n vm.swappiness)" = 13
          test -d /sys/module/dummy
          test -x /usr/games/sl
          echo 'host: {sysctl: {vm.swappiness: 14}, units: [missing.service]}' | cat plain.yaml - >prole.yaml
          if prole-image apply --yes; then exit 1; fi
          timeout 2m sh -c 'until sysctl -n vm.swappiness | grep -x 13; do sleep 2; done'
          cp plain.yaml prole.yaml
          prole-image apply --yes
          test "$(sysctl -n vm.swappiness)" = "$before"
          test ! -e /usr/games/sl
          prole-image apply --dry-run --exit-code
      - name: Rotate the token, and restore a backup
        run: |
          prole-image token rotate --yes
          kubectl create configmap kept
          openssl rand -hex 16 >passphrase
          prole-image backup real.age --passphrase-file passphrase
          kubectl delete configmap kept
          prole-image restore real.age "$NODE" --passphrase-file passphrase --yes
          prole-image status --wait 1
          kubectl get configmap kept
      - if: failure()
        run: prole-image support report.tar.gz
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-server
          path: report.tar.gz
