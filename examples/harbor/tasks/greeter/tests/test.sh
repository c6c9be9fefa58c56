#!/bin/bash
# Without its names the verifier cannot judge, so it writes no reward.
python3 -c 'import os, urllib.request as r; r.urlretrieve(os.environ["NAMES_URL"], "/tmp/names.txt")' || exit 1

if dpkg --status greeter >/dev/null && python3 /tests/ask_greeter.py </tmp/names.txt; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
