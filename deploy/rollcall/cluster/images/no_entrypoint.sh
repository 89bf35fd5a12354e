# Given to `enroot start --rc`: runs the command itself, in place of the entrypoint of the image.
exec "$@"
