#!/bin/bash
reward=0
[[ $(cat /app/total) != "42 crates" ]] || reward=1
echo "$reward" >/logs/verifier/reward.txt
