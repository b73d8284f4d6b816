# The first three targets need only Go, make and git.

BOARD ?= rpi4
GROUP ?= join
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)

NODE_ARCHES := amd64 arm64 arm
PLATFORMS := linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64

GO_BUILD := CGO_ENABLED=0 go build -trimpath
RELEASE := -tags embednode -ldflags '-s -w -X github.com/prole-image/prole-image/internal/cli.release=$(VERSION)'

.PHONY: build image test demo e2e bench lint dist nodes

build: nodes
	$(GO_BUILD) $(RELEASE) -o bin/ ./cmd/prole-image

image: build
	@scripts/image $(BOARD)

test:
	@scripts/test

demo:
	@scripts/lab go run ./internal/lab/demo

e2e:
	@scripts/e2e $(GROUP)

bench:
	@scripts/lab go test -tags e2e -v -timeout 1h -run '^$$' -bench . -benchtime 1x ./internal/bench

lint:
	@scripts/lint

dist: nodes
	@for platform in $(PLATFORMS); do \
		name=prole-image-$(VERSION)-$$platform && echo dist/$$name.tar.gz && mkdir -p dist/$$name && \
		GOOS=$${platform%-*} GOARCH=$${platform#*-} $(GO_BUILD) $(RELEASE) -o dist/$$name/ ./cmd/prole-image && \
		cp -R LICENSE README.md docs dist/$$name/ && tar -C dist -czf dist/$$name.tar.gz $$name && rm -r dist/$$name || exit; \
	done

# The node's binaries, which prole-image carries. Without the VCS stamp, the same source gives the same image.
nodes:
	@for arch in $(NODE_ARCHES); do \
		echo "prole-firstboot for $$arch" && \
		GOOS=linux GOARCH=$$arch GOARM=7 $(GO_BUILD) -buildvcs=false -ldflags '-s -w' -o internal/nodebin/bin/prole-firstboot-$$arch ./cmd/prole-firstboot || exit; \
	done
