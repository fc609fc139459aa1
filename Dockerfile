# The same files as `farside image` puts together.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo run --locked --release -- image --root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/bin LD_LIBRARY_PATH=/lib64
USER 65532
ENTRYPOINT ["farside"]
