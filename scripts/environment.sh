# Sourced by the other scripts. Set PYTHON to choose the interpreter of a new environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# use_environment NAME PIP_ARGUMENT...: activates $root/NAME, installing into it when the requirements or
# the kernel have changed.
use_environment() {
    local environment=$root/$1
    shift
    local wanted
    wanted=$(cat "$root"/setup.{cfg,py} "$root"/workers/kernel/*.[ch] - <<<"$root $*" | cksum)
    if [ "$(cat "$environment/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $environment ..." >&2
        [ -x "$environment/bin/pip" ] || "${PYTHON:-python3}" -m venv "$environment"
        # Most modules are never imported, and Python compiles the others when they are.
        TOKENMILL_REQUIRE_KERNEL=1 "$environment/bin/python" -m pip install --quiet --disable-pip-version-check \
            --no-compile "$@" >&2
        echo "$wanted" >"$environment/installed"
    fi
    unset PYTHONDONTWRITEBYTECODE  # or every process would compile the checkout again
    export PATH=$environment/bin:$PATH
}
