# The test sets STOCK in its own environment.
services:
  main:
    volumes: ["shared:/shared"]
    depends_on: [store]
  store:
    build: .
    volumes: ["shared:/shared"]
    command: ["sh", "-c", "sleep 3; echo ${STOCK} >/shared/stock; sleep infinity"]
    healthcheck:
      test: ["CMD", "cat", "/shared/stock"]
      interval: 2s
      retries: 100
volumes:
  shared:
