FROM python:3.12-slim
WORKDIR /app
COPY control greeter/DEBIAN/control
COPY greeter.py greeter/usr/bin/greeter
RUN chmod -R 755 greeter
