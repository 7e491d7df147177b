// Runs kernels for another process, on memory that they share.
//
// Usage: runner LIBRARY THREADS DESCRIPTOR BYTES. It prints the memory's address and its lanes. For
// each kernel's name that it reads, it calls the kernel on the struct at the start of that memory,
// and prints the size that the struct should have.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <iostream>
#include <string>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  void* memory = mmap(nullptr, std::stoll(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED,
                      std::stoi(arguments[3]), 0);
  if (!library || memory == MAP_FAILED) return 1;
  const auto symbol = [&](const std::string& name) {
    return dlsym(library, ("cairn_" + name).c_str());
  };
  ((void (*)(int))symbol("set_threads"))(std::stoi(arguments[2]));
  std::cout << (std::uintptr_t)memory << ' ' << *(std::int64_t*)symbol("lanes") << std::endl;
  for (std::string name; std::cin >> name;) {
    ((void (*)(void*))symbol(name))(memory);
    std::cout << *(std::int64_t*)symbol(name + "_bytes") << std::endl;
  }
}
