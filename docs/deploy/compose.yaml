# In this folder:
#   ./certificates && STARDB_PASSWORD=... docker compose up
# The nodes are then on ports 7827, 7837 and 7847, and the console is at https://localhost:7828.
x-node: &node
  image: stardb
  restart: unless-stopped
  secrets: [ca.pem, node.pem, node.key]
  environment:
    STARDB_PASSWORD: ${STARDB_PASSWORD:?}
    STARDB_HTTP: 0.0.0.0:7828
    STARDB_HTTP_HOST: one,two,three
    STARDB_PEER: 0.0.0.0:7829
    STARDB_TLS_CERT: /run/secrets/node.pem
    STARDB_TLS_KEY: /run/secrets/node.key
    STARDB_PEER_CA: /run/secrets/ca.pem
    STARDB_MEMORY_LIMIT: 2GB

services:
  one:
    <<: *node
    build: { context: ../.., dockerfile: docs/deploy/Dockerfile }
    command: serve --advertise one:7829
    ports: ["127.0.0.1:7827:7827", "127.0.0.1:7828:7828"]
    volumes: ["one:/data"]
  two:
    <<: *node
    pull_policy: never
    depends_on: [one]
    command: serve --advertise two:7829 --join one:7829
    ports: ["127.0.0.1:7837:7827"]
    volumes: ["two:/data"]
  three:
    <<: *node
    pull_policy: never
    depends_on: [one]
    command: serve --advertise three:7829 --join one:7829
    ports: ["127.0.0.1:7847:7827"]
    volumes: ["three:/data"]

secrets:
  ca.pem: { file: tls/ca.pem }
  node.pem: { file: tls/node.pem }
  node.key: { file: tls/node.key }

volumes:
  one:
  two:
  three:
