#!/bin/bash
set -e
dpkg-deb --build /app/greeter /tmp/greeter.deb
dpkg --install /tmp/greeter.deb
nohup greeter >/tmp/greeter.log 2>&1 &
until (: </dev/tcp/127.0.0.1/8077) 2>/dev/null; do sleep 0.1; done
