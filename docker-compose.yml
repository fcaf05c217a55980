# One RabbitMQ node, a leader and a standby. See docs/deployment.md.
name: warrener

services:
  # Makes the users' passwords on the first start, and keeps them in the volume `secrets`.
  definitions:
    build: .
    entrypoint: [sh, -c, warrener definitions --passwords /secrets > /secrets/definitions.json]
    volumes:
      - secrets:/secrets
    network_mode: none
    read_only: true
    cap_drop: [ALL]

  rabbitmq:
    image: rabbitmq:4.3-management
    # RabbitMQ files its data under the host's name, so that must not change.
    hostname: rabbitmq
    restart: unless-stopped
    depends_on:
      definitions:
        condition: service_completed_successfully
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - ./deploy/enabled_plugins:/etc/rabbitmq/enabled_plugins:ro
      - ./deploy/rabbitmq.conf:/etc/rabbitmq/conf.d/20-warrener.conf:ro
      - secrets:/secrets:ro
      - rabbitmq:/var/lib/rabbitmq

  coordinator:
    build: .
    restart: unless-stopped
    # No health check is needed: a coordinator waits for its broker.
    depends_on: [rabbitmq]
    deploy:
      replicas: 2
    environment:
      WARRENER_AMQP_URL: amqp://warrener-coordinator@rabbitmq/%2f
      WARRENER_PASSWORD_FILE: /secrets/warrener-coordinator
    volumes:
      - secrets:/secrets:ro
    read_only: true
    cap_drop: [ALL]

volumes:
  rabbitmq:
  secrets:
