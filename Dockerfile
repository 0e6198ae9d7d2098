# docker buildx build --platform linux/amd64,linux/arm64 -t REPOSITORY:TAG --push .

ARG BUILDER=docker.io/library/rust:1.95-bookworm

# Runs on the building machine and cross-compiles, which is far quicker than emulation.
FROM --platform=$BUILDPLATFORM $BUILDER AS build
ARG BUILDARCH
ARG TARGETARCH
ARG PROFILE=dist
RUN if [ "$TARGETARCH" != "$BUILDARCH" ]; then \
      apt-get update && \
      apt-get install -y --no-install-recommends "crossbuild-essential-$TARGETARCH" && \
      rustup target add aarch64-unknown-linux-gnu x86_64-unknown-linux-gnu; \
    fi
WORKDIR /src
COPY . .
# For `nearpull --version`, since .git is not copied.
ARG NEARPULL_COMMIT
RUN scripts/build-static.sh /out/nearpull "$TARGETARCH" && \
    install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt && \
    mkdir /cache

# No /usr or /lib: the chart mounts the node's there for credential plug-ins.
FROM scratch
COPY --from=build /out /
COPY --from=build --chown=65532:65532 /cache /var/lib/nearpull
ENV XDG_CACHE_HOME=/var/lib
USER 65532:65532
ENTRYPOINT ["/nearpull"]
CMD ["serve"]
