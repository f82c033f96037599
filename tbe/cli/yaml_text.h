/* Lays a description of settings out as YAML, for people to read. */
#ifndef TBE_CLI_YAML_TEXT_H
#define TBE_CLI_YAML_TEXT_H

#include "kvstore/base/text.h"

status append_as_yaml(text *out, const char *json);

#endif
