import subprocess


def succeed(*command, **options):
    """Run a command that must exit with 0, and return all that it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
