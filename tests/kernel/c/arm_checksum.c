/* The checksum against its definition. With an argument, the processor seems to lack the
 * instruction: every processor that qemu emulates has it. */
#include <assert.h>
#include <stdlib.h>
#include <sys/auxv.h>

#include "bytes.h"

static unsigned long hidden;

unsigned long __real_getauxval(unsigned long type);
unsigned long __wrap_getauxval(unsigned long type) {
    return __real_getauxval(type) & ~(type == AT_HWCAP ? hidden : 0);
}

int main(int count, char **arguments) {
    hidden = count > 1 ? HWCAP_CRC32 : 0;
    assert(sw_crc32c((const uint8_t *)"123456789", 9) == 0xE3069283);

    static uint8_t data[4000];
    for (int start = 0; start < 3; start++) {
        uint32_t crc = ~0u;
        for (int size = 0; start + size < (int)sizeof data; size++) {
            assert(sw_crc32c(data + start, size) == ~crc);
            crc ^= data[start + size] = rand();
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
        }
    }
}
