#include "kvstore/base/crc32c.h"

#include <pthread.h>
#include <string.h>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_SUPPORTED() __builtin_cpu_supports("sse4.2")
#define CRC_WORD(crc, word) ((crc) = (uint32_t)_mm_crc32_u64(crc, word))
#else
#include <sys/auxv.h>
#define CRC_TARGET
#define CRC_SUPPORTED() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC_WORD(crc, word)                                                                        \
    __asm__(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word))
#endif

static uint32_t byte_table[256];

static void fill_byte_table(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
        byte_table[byte] = crc;
    }
}

CRC_TARGET static uint32_t crc_of_words(uint32_t crc, const unsigned char *bytes, size_t words)
{
    for (size_t i = 0; i < words; i++) {
        uint64_t word;
        memcpy(&word, bytes + i * sizeof word, sizeof word);
        CRC_WORD(crc, word);
    }
    return crc;
}

uint32_t crc32c(uint32_t crc, const void *bytes, size_t count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_byte_table);
    const unsigned char *data = bytes;
    size_t words = CRC_SUPPORTED() ? count / 8 : 0;
    crc = words ? crc_of_words(~crc, data, words) : ~crc;
    for (size_t i = words * 8; i < count; i++) crc = (crc >> 8) ^ byte_table[(crc ^ data[i]) & 255];
    return ~crc;
}
