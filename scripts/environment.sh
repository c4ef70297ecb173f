# Sourced by the scripts beside it: `set_up EXTRAS` makes a virtual environment with the project in it.
#   PYTHON  the interpreter to make it with (default: python3)
#   TORCH   what pip installs for torch, options included (default: torch==2.13.0)
#   VENV    where it goes (default: .venv in the checkout)
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$checkout/.venv}

set_up() {
    local extras=$1 torch=${TORCH:-torch==2.13.0} wanted
    wanted="$torch $checkout $(cksum <"$checkout/pyproject.toml")"
    if [ "$(cat "$venv/.set-up-$extras" 2>/dev/null)" != "$wanted" ]; then
        echo "Setting up $venv" >&2
        [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
        # torch goes first and by itself, so that no other package chooses its build.
        # shellcheck disable=SC2086
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check $torch >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$checkout${extras:+[$extras]}" >&2
        # pip compiles what it installs, but not a checkout, and PYTHONDONTWRITEBYTECODE would leave that to every start.
        "$venv/bin/python" -m compileall -q -x /tests/data/ "$checkout"/{launcher,recipes,tests}
        echo "$wanted" >"$venv/.set-up-$extras"
    fi
    export PATH="$venv/bin:$PATH"
}
