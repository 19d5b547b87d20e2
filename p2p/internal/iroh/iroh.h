// Every call blocks. One that fails returns -1 and fills error, which has
// IROH_ERROR_BYTES. A key has 32 bytes, an address is IP:PORT, and zero millis is no limit.
#include <stddef.h>
#include <stdint.h>

#define IROH_ERROR_BYTES 256

// These return a handle.
int64_t iroh_bind(const char *address, const char *relay, uint8_t *key, uint16_t *port, char *error);
int64_t iroh_dial(int64_t endpoint, const uint8_t *key, const char *address, uint64_t millis, char *error);
int64_t iroh_accept(int64_t endpoint, uint8_t *key, char *error);
int64_t iroh_open_stream(int64_t connection, uint64_t millis, char *error);
int64_t iroh_accept_stream(int64_t connection, uint64_t millis, char *error);

// iroh_read returns 0 at the end of the stream.
int64_t iroh_read(int64_t stream, uint8_t *buffer, size_t length, uint64_t millis, char *error);
int64_t iroh_write(int64_t stream, const uint8_t *data, size_t length, uint64_t millis, char *error);

// iroh_free ends the calls that wait on an endpoint or a connection. A stream still delivers what was written.
void iroh_free(int64_t handle);
