FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags=-s -o /out/idem ./cmd/idem
RUN mkdir -p /empty/data /empty/tmp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65532:65532 /empty/ /
COPY --from=build /out/idem /idem
USER 65532:65532
# The default store and journal are here. Name the volume, or a new container runs old keys again.
VOLUME /data
WORKDIR /data
ENV XDG_STATE_HOME=/data IDEM_LISTEN=:8080
EXPOSE 8080
ENTRYPOINT ["/idem"]
CMD ["--help"]
