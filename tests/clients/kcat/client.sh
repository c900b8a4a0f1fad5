#!/usr/bin/env bash
# kcat, behind the command line of ../README.md.
set -euo pipefail

command=$1 bootstrap=$2 topic=$3
shift 3
kcat=(kcat -q -Z -b "$bootstrap")
format='%p\t%o\t%T\t%k\t%s\t%h\n'

case $command in
produce)
    options=(-p "$1" -z "$2" -X "acks=$3")
    [[ $3 == all ]] && options+=(-X enable.idempotence=true)
    IFS=, read -ra headers <<<"$4"
    for header in "${headers[@]}"; do
        options+=(-H "$header")
    done
    # With -Z, kcat sends an empty field as null.
    sed 's/^NULL\t/\t/; s/\tNULL$/\t/' | "${kcat[@]}" -P -t "$topic" -K $'\t' "${options[@]}"
    ;;
consume)
    exec "${kcat[@]}" -G "$1" -c "$2" -f "$format" -X auto.offset.reset=earliest "$topic"
    ;;
seek)
    exec "${kcat[@]}" -C -t "$topic" -p "$1" -o "s@$2" -c "$3" -f "$format"
    ;;
*)
    echo "unknown command $command" >&2
    exit 2
    ;;
esac
