#!/bin/bash
set -eu
stock=$(cat /shared/stock)
echo "$stock $UNIT" >total
