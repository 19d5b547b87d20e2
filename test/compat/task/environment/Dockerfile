# The test fills in its registry. The image sets UNIT.
FROM REGISTRY/shop:v1
ENV ORDERS=/app/orders.txt
WORKDIR /app
COPY orders.txt .
RUN echo "pears 30" >>"$ORDERS" && chown app /app
USER app
