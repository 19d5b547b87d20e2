#!/bin/bash
set -eu
total=0
while read -r _ quantity; do
  total=$((total + quantity))
done <"$ORDERS"
echo "$total $UNIT" >total
