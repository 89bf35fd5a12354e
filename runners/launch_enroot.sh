#!/usr/bin/env bash
# Starts Rollcall's jobs with enroot. docs/images.md describes the variables, for those who adapt this script.
#
#   launch_enroot.sh import             writes $IMAGE to $SQUASH_FILE
#   launch_enroot.sh start COMMAND...   becomes COMMAND, inside $SQUASH_FILE
#
# Rollcall calls `import` once for each digest and architecture, with a fresh name that it renames on success.
set -euo pipefail

# enroot's default, /run/enroot, is root's; and the login node's XDG_RUNTIME_DIR is missing on a compute node.
if [[ ! -w ${XDG_RUNTIME_DIR:-/run} ]]; then
    export XDG_RUNTIME_DIR=${TMPDIR:-/tmp}/rollcall-runtime-$UID
fi

case ${1-} in
import)
    export ENROOT_TRANSFER_RETRIES=${ENROOT_TRANSFER_RETRIES:-3}
    enroot import --arch "$IMAGE_ARCH" -o "$SQUASH_FILE" "docker://$IMAGE"
    unsquashfs -s "$SQUASH_FILE" >/dev/null
    ;;
start)
    shift
    options=()
    for name in $CONTAINER_ENV; do
        options+=(--env "$name") # by name, so that no secret shows in `ps`
    done
    while IFS=: read -r source target mode; do
        options+=(--mount "$source:$target:none:x-create=auto,rbind,$mode")
    done <<<"$CONTAINER_MOUNTS"
    # A login shell would reset the image's PATH, and without --rc the command goes to the image's entrypoint.
    export ENROOT_LOGIN_SHELL=no
    trap '' USR2 # some sites send the time warning to every process, and it would end the squashfuse that serves /
    exec enroot start --rw --rc "$CONTAINER_RC" "${options[@]}" "$SQUASH_FILE" "$@"
    ;;
*)
    echo "usage: $0 import | start COMMAND..." >&2
    exit 2
    ;;
esac
