// libcuda: modules and launches. An image from the real NVRTC is traced to its source in Surefoot's
// kernel cache, and that is compiled with `shim.h` to run on the CPU.

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include "gpu.h"

namespace fs = std::filesystem;
using Kernel = void (*)(unsigned long long);

struct Image {
    fs::path path;
    std::string bytes;
    std::once_flag is_built;
    int architecture;
    bool is_ptx;
    void* library;
};

struct CUmod_st {
    Gpu* gpu;
    Image* image;
};

struct CUfunc_st : CUmod_st {
    Kernel kernel;
};

static std::string read(const fs::path& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

static Image* find_image(const char* bytes) {
    constexpr size_t CHECKSUM_BYTES = 8;
    static std::mutex mutex;
    static auto& known = *new std::map<fs::path, Image>;
    std::lock_guard lock(mutex);
    for (fs::path path : fs::directory_iterator(getenv("SUREFOOT_KERNEL_CACHE"))) {
        if (path.extension() != ".bin") continue;
        Image& image = known[path];
        if (image.path.empty()) image.path = path, image.bytes = read(path);
        // One byte at a time, since the length of the given image is unknown.
        const auto end = image.bytes.end() - CHECKSUM_BYTES;
        if (std::mismatch(image.bytes.begin(), end, bytes).first == end) return &image;
    }
    return nullptr;
}

static void build(Image& image) {
    const std::string source = fs::path(image.path).replace_extension("cu"), text = read(source);
    const std::string log = text.substr(text.rfind("/*\nNVRTC"));
    std::smatch target;
    std::regex_search(log, target, std::regex("architecture=(sm|compute)_(\\d+)"));
    image.is_ptx = target[1] == "compute";
    image.architecture = std::stoi(target[2]);
    const bool spills = std::regex_search(log, std::regex("[1-9]\\d* bytes (stack frame|spill)"));
    require(image.is_ptx || (log.find("spill") != log.npos && !spills), source + " spills registers:\n" + log);

    const size_t key = std::hash<std::string>()(read(SHIM) + text.substr(0, text.size() - log.size()));
    const std::string library = image.path.parent_path() / (std::to_string(key) + ".so");
    const std::string partial = library + std::to_string(gettid());
    // A GPU faults on a misaligned access, so the emulation must too.
    const std::string command = "c++ -std=c++17 -w -shared -fPIC -fno-gnu-unique -ffp-contract=off -U_FORTIFY_SOURCE"
        " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"
        " -include '" SHIM "' -x c++ '" + source + "' -o '" + partial + "'";
    if (!fs::exists(library)) {
        require(system(command.c_str()) == 0, "failed: " + command);
        fs::rename(partial, library);
    }
    require((image.library = dlopen(library.c_str(), RTLD_NOW)), "cannot load " + library);
}

CUresult cuModuleLoadData(CUmodule* module, const void* bytes) {
    Gpu* gpu = current_gpu();
    if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
    Image* image = find_image(static_cast<const char*>(bytes));
    if (!image || (*gpu)["fail_to_load"]) return CUDA_ERROR_INVALID_IMAGE;
    std::call_once(image->is_built, build, *image);
    const bool fits = image->is_ptx ? image->architecture <= gpu->architecture : image->architecture == gpu->architecture;
    if (!fits) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    ++(*gpu)["modules"];
    return *module = new CUmod_st{gpu, image}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (module->gpu != current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    const auto kernel = reinterpret_cast<Kernel>(dlsym(module->image->library, name));
    return kernel ? (*function = new CUfunc_st{*module, kernel}, CUDA_SUCCESS) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream handle, void** arguments, void** extra) {
    Stream* stream = find_stream(handle);
    if (!stream || function->gpu != current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!blocks || threads % 32 || grid_y * grid_z * block_y * block_z != 1 || shared || extra) return CUDA_ERROR_INVALID_VALUE;
    Gpu& gpu = stream->gpu;
    if (gpu["fail_to_launch"]) return CUDA_ERROR_LAUNCH_FAILED;
    Image& image = *function->image;
    Lock lock(gpu.mutex);
    ++gpu["launches"];
    gpu.last_kernel = image.path;
    stream->queue([=, &gpu, &image, table = *static_cast<CUdeviceptr*>(arguments[0])] {
        using Emulate = void (*)(Kernel, unsigned, unsigned, CUdeviceptr, bool);
        gpu.host(table, 1);
        reinterpret_cast<Emulate>(dlsym(image.library, "emulate"))(function->kernel, blocks, threads, table, gpu.backwards);
        ++gpu["finished_launches"];
    });
    return CUDA_SUCCESS;
}
