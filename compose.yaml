# The server on PostgreSQL. There are no default secrets: docs/service.md shows how to set the three.
# This file has not been run.
name: kernelpick

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: kernelpick
      POSTGRES_DB: kernelpick
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    ports:
      # For tuners and the command line.
      - "${KERNELPICK_BIND:-127.0.0.1}:5432:5432"
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that runs during the first set-up listens on its socket alone.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=kernelpick"]
      interval: 5s
      retries: 12

  server:
    build:
      context: .
      target: server
    restart: unless-stopped
    depends_on:
      database:
        condition: service_healthy
    environment:
      KERNELPICK_DB: postgresql://kernelpick@database/kernelpick
      # Apart from the URL, where it would have to be escaped.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      KERNELPICK_TOKEN: ${KERNELPICK_TOKEN:?set KERNELPICK_TOKEN}
      KERNELPICK_REPORT_TOKEN: ${KERNELPICK_REPORT_TOKEN:?set KERNELPICK_REPORT_TOKEN}
    ports:
      - "${KERNELPICK_BIND:-127.0.0.1}:8470:8470"

volumes:
  database:
