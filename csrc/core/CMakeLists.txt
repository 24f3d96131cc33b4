# What every backend and every host needs. It depends on neither Python nor torch.
add_library(core OBJECT frozen.cpp platform.cpp quantization.cpp validation.cpp)
target_include_directories(core PUBLIC ${PROJECT_SOURCE_DIR}/csrc)
