#!/usr/bin/env bash
# The functions that the install scripts share. A script sources this file from the `tests` folder.

tools=$(dirname "$PWD")/target/tools
mkdir -p "$tools"

fail() {
    echo "tests/install: $1" >&2
    exit 1
}

# conda_forge DIRECTORY PACKAGE...
conda_forge() {
    local conda
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    [[ $conda ]] || fail "$2 comes from conda-forge, so install micromamba (or conda) and run this again"
    "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# maven DIRECTORY POM: copies the jars of the POM's dependencies.
maven() {
    mvn --batch-mode --quiet --file "$2" -DoutputDirectory="$1" \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
}

# step NAME INPUT...: runs install_NAME into an empty directory, unless that was done with the same
# input files and the same recipe.
step() {
    local name=$1 directory=$tools/$1 inputs
    shift
    inputs=$({ echo "$directory"; declare -f "install_$name"; cat /dev/null "$@"; } | cksum)
    [[ -f $directory/.inputs && $(<"$directory/.inputs") == "$inputs" ]] && return
    echo "tests/install: $name"
    rm -rf "$directory"
    "install_$name" "$directory"
    echo "$inputs" >"$directory/.inputs"
}
