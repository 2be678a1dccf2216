# Redis and a client in unmodified images, with a lane between them. See containers.md.
# It has been tried only as namespaces, and not under Docker.

x-sidelane: &sidelane
  environment:
    LD_PRELOAD: /opt/libsidelane-preload.so
  volumes:
    - /usr/local/lib/libsidelane-preload.so:/opt/libsidelane-preload.so:ro
    - sidelane:/run/sidelane

services:
  redis:
    <<: *sidelane
    image: redis:7-bookworm
  client:
    <<: *sidelane
    image: redis:7-bookworm
    command: redis-benchmark -h redis -t get -n 2000000 -q
    depends_on: [redis]

volumes:
  # Docker keeps a volume out of reach of the host's other users.
  sidelane:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=1m,mode=1777
