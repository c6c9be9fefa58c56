# Static programs: the guest must run in any image, and the lab has no C library to offer.
export CGO_ENABLED = 0

PREFIX ?= /usr/local
PLATFORMS = linux-amd64 linux-arm64 darwin-arm64
COMMIT = $(if $(wildcard .git),$(shell git describe --always --dirty --abbrev=40 --exclude '*'))
BUILD_PROGRAM = go build -buildvcs=false -ldflags='-s -w -X main.commit=$(COMMIT)'
# Snapshots are named for the guest's bytes, so it must not change with each commit.
BUILD_GUEST = go build -buildvcs=false -ldflags='-s -w'
# `make lint` runs vet, which here would also type-check every dependency.
TEST = go test -vet=off
GOLANGCI_LINT_VERSION = v2.12.2
GOLANGCI_LINT = .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)
GOLANGCI_LINT_PACKAGE = github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
VENV = .tools/venv
UV = .tools/uv/bin/uv
# Go downloads only as many modules at once as it has cores, which takes minutes on a small host.
MANY_AT_ONCE = GOMAXPROCS=32
# One that can import human_eval, if OpenAI's harness is to be measured. Debian's is the sandbox's build.
BENCH_PYTHON = /usr/bin/python3
PYTHON_SOURCE = $(shell git ls-files '*.py' | grep -v -e _test.py -e testdata/ -e /tests/)
# Concurrent packages that do not link the Temporal server, which is slow to build twice.
RACE = ./internal/... ./orchestrator/schedule ./orchestrator/direct ./worker/egress ./worker/sandbox/internal/... ./worker/sandbox/runtimes
# The whole jobs that the lab runs; it has no network and is slow.
LAB_JOBS = TestDemo|TestHumanEval|TestCommandAgent|TestKillAndResume

.PHONY: build build-race install dist demo test test-python test-peers test-models check-deploy test-firecracker test-cgroup2 test-power lint bench bench-density host dev clean

build:
	@$(MANY_AT_ONCE) go list -deps ./cmd/... >/dev/null || echo "Trying again, with fewer downloads at once."
	$(BUILD_PROGRAM) -o bin/ ./cmd/rollfarm
	$(BUILD_GUEST) -o bin/ ./cmd/rollfarm-guest

# Only fills Go's cache, for `make test`.
build-race:
	CGO_ENABLED=1 go build -race $(RACE) ./worker

install: build
	deploy/install-tree bin $(DESTDIR)$(PREFIX)

dist: build $(addprefix dist-,$(PLATFORMS)) $(UV)
	$(UV) build --quiet --wheel --no-create-gitignore --out-dir dist clients/python
	cd dist && sha256sum rollfarm* >SHA256SUMS

dist-%: private OS = $(word 1,$(subst -, ,$*))
dist-%: private ARCH = $(word 2,$(subst -, ,$*))
dist-%: build
	GOOS=$(OS) GOARCH=$(ARCH) $(BUILD_PROGRAM) -trimpath -o bin/$*/ ./cmd/rollfarm
	$(if $(filter linux,$(OS)),GOOS=$(OS) GOARCH=$(ARCH) $(BUILD_GUEST) -trimpath -o bin/$*/ ./cmd/rollfarm-guest)
	deploy/package bin/$* $(OS) $(ARCH) dist

demo: host build
	rm -rf out/demo
	bin/rollfarm run examples/demo/job.yaml --out out/demo --allow-emulation

test: dev build test-python
	$(TEST) -parallel 6 -timeout 40m ./...
	CGO_ENABLED=1 $(TEST) -race $(RACE)
	CGO_ENABLED=1 $(TEST) -race -run 'TestWorker|TestAdmission|Pool' ./worker

test-python: dev build
	cd clients/python && ../../$(VENV)/bin/pytest -q

# Other projects' own clients against a real farm, and the adapters' types against their source.
test-peers: host build .tools/peers/installed
	.tools/peers/bin/mypy --cache-dir .mypy_cache/peers clients/python/src examples/inspect
	.tools/peers/bin/pytest -q clients/python/tests/peers

# Fetches a small model, and trains it.
test-models: host build .tools/models/installed
	.tools/models/bin/pytest -q clients/python/tests/models
	ROLLFARM_TEST_MODELS=$(CURDIR)/.tools/models go test -count 1 -v -timeout 30m -run TestRealModel ./e2e

check-deploy: build .tools/promtool .tools/compose/installed
	go test -count 1 -v ./deploy
	go test -count 1 -v -run TestDeploymentFiles ./e2e

test-firecracker: host build
	$(TEST) -c -o bin/ ./worker/sandbox/firecracker ./e2e
	go run ./deploy/lab 'bin/firecracker.test -test.v -test.short -test.timeout 2h; cd e2e; ../bin/e2e.test -test.v -test.timeout 2h -test.run "$(LAB_JOBS)"'

# The lab has cgroup v2 alone, whatever this host has. The suite runs as root, then TestRootless runs it as nobody.
test-cgroup2: host build
	$(TEST) -c -o bin/ ./worker/sandbox/namespace
	go run ./deploy/lab -runtime namespace 'bin/namespace.test -test.v -test.short -test.timeout 2h'

# Each command is one boot of the lab, which ends without a sync.
test-power: private IN_LAB = cd e2e; ROLLFARM_TEST_POWER=/mnt ../bin/e2e.test -test.v -test.timeout 1h -test.run
test-power: host build
	$(TEST) -c -o bin/ ./e2e
	go run ./deploy/lab -runtime namespace '$(IN_LAB) TestPowerCut' '$(IN_LAB) TestPowerCut' '$(IN_LAB) TestJobsFinishAfterPowerCuts'

lint: dev $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l $$(git ls-files '*.go')); test -z "$$unformatted" || { echo "Not formatted: $$unformatted"; exit 1; }
	$(GOLANGCI_LINT) run
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy $(PYTHON_SOURCE)

bench bench-density: export ROLLFARM_GUEST = $(CURDIR)/bin/rollfarm-guest

# One at a time, on a quiet host. They rewrite the figures in docs/performance.md.
bench: host build
	go run ./bench/humaneval -write -python $(BENCH_PYTHON)
	go run ./bench/claim -write
	go run ./bench/fork -write
	go run ./bench/start -write
	go run ./bench/fleet -write
	go run ./bench/score -write
	go run ./bench/memory -write
	go run ./bench/trace -write
	go run ./bench/trace -write -runtime gvisor
	go run ./bench/trace -write -runtime qemu
	go run ./bench/read -write

bench-density: host build
	go run ./bench/density -write
	go run ./bench/density -write -runtime firecracker

host:
	deploy/install-packages
	deploy/install-firecracker --if-useful || echo "Going on without Firecracker."

# The tests that need these servers are skipped without them.
dev: $(VENV)/installed $(if $(shell command -v micromamba),.tools/servers/installed)
	deploy/install-packages --dev

.tools/servers/installed:
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge seaweedfs temporalio-cli
	touch $@

.tools/compose/installed:
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge docker-compose
	touch $@

# Unpacked, since installing Debian's package would start a server.
.tools/promtool:
	mkdir -p $@.d
	cd $@.d && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb .
	mv $@.d/usr/bin/promtool $@
	rm -r $@.d

$(VENV)/installed: deploy/dev-requirements.txt
	deploy/install-packages --dev
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r $<
	touch $@

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==0.13.15

.tools/models/installed: deploy/models-requirements.txt clients/python/pyproject.toml | $(UV)
	test -e $(@D)/bin/python || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.13 pytorch-cpu=2.14.1
	$(UV) pip install --quiet --python $(@D)/bin/python -r $< -e clients/python
	touch $@

# Harbor needs Python 3.12. Of verl, the tests use one module, which needs only requests.
.tools/peers/installed: deploy/peers-requirements.txt clients/python/pyproject.toml | $(UV)
	test -e $(@D)/bin/python || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.12
	$(UV) pip install --quiet --python $(@D)/bin/python -r $< -e clients/python
	$(UV) pip install --quiet --python $(@D)/bin/python --no-deps verl==0.9.1
	touch $@

$(GOLANGCI_LINT):
ifneq ($(shell command -v micromamba),)
	micromamba create -q -y -p $(CURDIR)/$@.d -c conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION:v%=%)
else
	$(MANY_AT_ONCE) go install -n $(GOLANGCI_LINT_PACKAGE) >/dev/null 2>&1 || true
	GOBIN=$(CURDIR)/$@.d/bin go install $(GOLANGCI_LINT_PACKAGE)
endif
	mv $@.d/bin/golangci-lint $@
	rm -r $@.d

clean:
	rm -rf bin dist out .tools
