# From the repository's root: docker build -f deploy/Dockerfile -t rollfarm .
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN make build

FROM debian:bookworm-slim
# 0 leaves Firecracker out, for hosts without KVM.
ARG FIRECRACKER=1
COPY deploy/install-packages deploy/install-firecracker /tmp/install/
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates curl runsc \
 && /tmp/install/install-packages \
 && if [ "$FIRECRACKER" = 1 ]; then /tmp/install/install-firecracker; fi \
 && rm -rf /tmp/install /var/lib/apt/lists/* \
 && useradd --uid 7433 --no-create-home rollfarm \
 && install -d -o rollfarm -g rollfarm /var/lib/rollfarm-serve
COPY --from=build /src/bin/rollfarm /src/bin/rollfarm-guest /usr/local/bin/
ENV ROLLFARM_HOME=/var/lib/rollfarm
EXPOSE 7433
ENTRYPOINT ["rollfarm"]
