# Sourced by the other scripts. Set PYTHON to choose the interpreter of a new environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# use_environment NAME PIP_ARGUMENT...: activates $root/NAME, installing into it when the requirements,
# the kernel's sources or the compiler have changed.
use_environment() {
    local environment=$root/$1
    shift
    local wanted
    wanted=$(cat "$root"/setup.{cfg,py} "$root"/workers/kernel/*.[ch] - <<<"$root $* $(type -p cc)" | cksum)
    if [ "$(cat "$environment/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $environment ..." >&2
        [ -x "$environment/bin/pip" ] || "${PYTHON:-python3}" -m venv "$environment"
        # Most modules are never imported, and Python compiles the others when they are.
        "$environment/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@" >&2
        echo "$wanted" >"$environment/installed"
    fi
    unset PYTHONDONTWRITEBYTECODE  # or every process would compile the checkout again
    export PATH=$environment/bin:$PATH
}
