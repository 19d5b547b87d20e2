# The test supplies files.tar.
FROM scratch
ADD files.tar /
ENV PATH=/usr/bin:/usr/sbin
WORKDIR /app
RUN chown app /app
