# The template that E2B's code interpreter SDK asks for. See docs/reference/code-interpreter.md.
FROM base
USER user
WORKDIR /home/user

# Another package index, and its host if it has no TLS.
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
COPY requirements.txt /opt/code-interpreter/
RUN pip install --only-binary=:all: --no-compile --no-cache-dir --disable-pip-version-check --progress-bar=off \
    --requirement /opt/code-interpreter/requirements.txt

# This compiles only the modules that are used, and fills the font cache.
RUN python3 -c 'import io, pandas; pandas.DataFrame([1]).plot().figure.savefig(io.BytesIO())'

COPY server /opt/code-interpreter/server
CMD ["python3", "/opt/code-interpreter/server"]
HEALTHCHECK CMD curl -fsS http://127.0.0.1:49999/health
