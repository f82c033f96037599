/* Stands in for libFuzzer: gives a harness each file that is named, once. */
#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv)
{
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        REQUIRE(file && fseek(file, 0, SEEK_END) == 0);
        size_t size = (size_t)ftell(file);
        uint8_t *data = malloc(size ? size : 1);
        rewind(file);
        REQUIRE(data && fread(data, 1, size, file) == size);
        (void)fclose(file);
        printf("%s\n", argv[i]);
        LLVMFuzzerTestOneInput(data, size);
        free(data);
    }
    return 0;
}
