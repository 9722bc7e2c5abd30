/* Stands in for NVRTC. Its "machine code" is the program's own text, which null_launches.c has compiled. */
#include <stdlib.h>
#include <string.h>

/* No real version, so that what is cached under it is never given to a real driver. */
int nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 999; return 0; }
int nvrtcCreateProgram(char **program, const char *text) { *program = strdup(text); return 0; }
int nvrtcDestroyProgram(char **program) { free(*program); return 0; }
int nvrtcCompileProgram(void) { return 0; }
int nvrtcGetProgramLogSize(char *program, size_t *size) { *size = 1; return 0; }
int nvrtcGetProgramLog(char *program, char *log) { *log = 0; return 0; }
int nvrtcGetCUBINSize(char *program, size_t *size) { *size = strlen(program) + 1; return 0; }
int nvrtcGetCUBIN(char *program, char *code) { strcpy(code, program); return 0; }
