// All that MLX's C API takes from the C library, for bindgen. No system header is read, so the
// libclang wheel never meets an SDK newer than itself or another compiler's headers, and the
// bindings for any target can be made on any host.

#define bool _Bool
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;
typedef struct FILE FILE;

// In place of half.h, which has no half types on x86. mlx-rs only reinterprets their bits.
#define MLX_HALF_H
#define HAS_FLOAT16
#define HAS_BFLOAT16
typedef _Float16 float16_t;
typedef unsigned short bfloat16_t;
