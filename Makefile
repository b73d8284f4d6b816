# The first three targets need only Go, make and git.

BOARD ?= rpi4
GROUP ?= join
PACKAGES ?= ./...
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
PLATFORMS ?= linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64

NODE_ARCHES := amd64 arm64 arm

GO_BUILD := CGO_ENABLED=0 GOAMD64=v1 GOARM64=v8.0 GOARM=7 go build -trimpath
RELEASE := -tags embednode -ldflags '-s -w -X github.com/prole-image/prole-image/internal/cli.release=$(VERSION)'

.PHONY: build image test demo e2e bench lint dist nodes

build: nodes
	$(GO_BUILD) $(RELEASE) -o bin/ ./cmd/prole-image

image: build
	@scripts/image $(BOARD)

test:
	@scripts/test $(TESTFLAGS) $(PACKAGES)

demo:
	@scripts/lab go run ./internal/lab/demo

e2e:
	@scripts/e2e $(GROUP)

bench:
	@scripts/lab scripts/install bench
	@go test -v -count 1 -run '^TestBatchesTakeAThirdOfTheTime$$' ./internal/lab/sim
	@scripts/lab go test -tags e2e -v -timeout 2h -run '^$$' -bench . -benchtime 1x ./internal/lab/bench

lint:
	@scripts/lint

dist: nodes
	@rm -rf dist
	@for platform in $(PLATFORMS); do \
		echo "prole-image for $$platform" && \
		GOOS=$${platform%-*} GOARCH=$${platform#*-} \
			$(GO_BUILD) $(RELEASE) -o out/dist/$$platform/ ./cmd/prole-image || exit; \
	done
	@CGO_ENABLED=0 go run -trimpath ./packaging $(VERSION) $(addprefix out/dist/,$(PLATFORMS))

# The node's binaries, which prole-image carries. Without the VCS stamp, the same source gives the same image.
nodes:
	@for arch in $(NODE_ARCHES); do \
		echo "prole-firstboot for $$arch" && \
		GOOS=linux GOARCH=$$arch $(GO_BUILD) -buildvcs=false -ldflags '-s -w' \
			-o internal/image/nodebin/bin/prole-firstboot-$$arch ./cmd/prole-firstboot || exit; \
	done
