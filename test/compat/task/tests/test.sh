#!/bin/bash
# The owner shows that the agent ran as the Dockerfile's user.
reward=0
[[ $(cat /app/total) != "42 crates" || $(stat -c %U /app/total) != app ]] || reward=1
echo "$reward" >/logs/verifier/reward.txt
