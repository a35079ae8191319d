#include "scratch.h"

#include <pthread.h>
#include <stdlib.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

static const int64_t KEPT_BYTES = 32 << 20;

static _Thread_local sw_scratch mine;
static pthread_key_t at_thread_exit;

static void destroy(void *pointer) {
    sw_scratch *scratch = pointer;
    for (int n = 0; n < SW_BUFFER_COUNT; n++) free(scratch->buffer[n]);
    ZSTD_freeCCtx(scratch->zstd_encoder);
    ZSTD_freeDCtx(scratch->zstd_decoder);
    if (scratch->inflater.state) zng_inflateEnd(&scratch->inflater);
    if (scratch->deflater.state) zng_deflateEnd(&scratch->deflater);
}

__attribute__((constructor)) static void create_key(void) {
    pthread_key_create(&at_thread_exit, destroy);
}

sw_scratch *sw_my_scratch(void) {
    if (!pthread_getspecific(at_thread_exit)) pthread_setspecific(at_thread_exit, &mine);
    return &mine;
}

uint8_t *sw_borrow(sw_buffer which, int64_t size) {
    sw_scratch *scratch = sw_my_scratch();
    if (size >= scratch->capacity[which]) {
        int64_t capacity = (size + size / 8 + 4096) & ~(int64_t)63;
        free(scratch->buffer[which]);
        scratch->buffer[which] = aligned_alloc(64, capacity);
        scratch->capacity[which] = scratch->buffer[which] ? capacity : 0;
    }
#ifdef __SANITIZE_ADDRESS__ /* A buffer's spare capacity would hide a small overrun. */
    if (scratch->buffer[which]) {
        ASAN_POISON_MEMORY_REGION(scratch->buffer[which], scratch->capacity[which]);
        ASAN_UNPOISON_MEMORY_REGION(scratch->buffer[which], size);
    }
#endif
    return scratch->buffer[which];
}

void sw_release_large(void) { sw_release_above(KEPT_BYTES); }

void sw_release_above(int64_t nbytes) {
    for (int n = 0; n < SW_BUFFER_COUNT; n++) {
        if (mine.capacity[n] <= nbytes) continue;
        free(mine.buffer[n]);
        mine.buffer[n] = NULL;
        mine.capacity[n] = 0;
    }
}
