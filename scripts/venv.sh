#!/bin/sh
# Usage: venv.sh PYTHON FOLDER
# Makes a virtual environment, or says what is missing for one.
set -eu

if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "FlowState needs Python 3.11 or later, and $1 is missing or older. Name another: make PYTHON=python3.12 ..." >&2
    exit 1
fi
if ! "$1" -c 'import ensurepip' 2>/dev/null; then
    echo "$1 cannot make virtual environments. On Debian and Ubuntu: sudo apt-get install python3-venv" >&2
    exit 1
fi
echo "Making a virtual environment in $2."
"$1" -m venv "$2"
